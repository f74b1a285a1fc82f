"""`trace`: what the mail log says of a message. `send` follows its message with the same code."""
