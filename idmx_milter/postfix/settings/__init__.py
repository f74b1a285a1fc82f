"""Reading a Postfix instance's settings, and the names of our parts in them."""
