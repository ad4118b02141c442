"""What elf finds out about a run and tells the user: its overview, likely mistakes, and the causes of failures."""
