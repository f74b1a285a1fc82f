"""One message: its bytes, its envelope and how it is recognised."""
