"""What `setup` changes in main.cf and master.cf."""
