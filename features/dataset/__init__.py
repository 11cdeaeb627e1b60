"""Which videos there are: folders, lists, and knowing a file by its content."""
