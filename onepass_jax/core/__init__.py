"""What several folders need: errors, scalar losses, versioned files, progress bars."""
