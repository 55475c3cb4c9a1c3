"""Names what is wrong with a fabric. No I/O. It lies below campaigns and faults, so it cannot know their schedule."""
