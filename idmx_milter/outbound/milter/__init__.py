"""The milter, which sees mail as it is submitted."""
