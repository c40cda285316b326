"""What every layer needs: checks of arguments, the clock, files and workers."""
