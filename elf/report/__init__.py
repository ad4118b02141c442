"""One self-contained HTML page about a run, or several. It is made from their files alone, and has no script."""
