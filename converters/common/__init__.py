"""What every other folder needs: errors, warnings, and ways through trees of modules."""
