"""What algebra predicts, and how the counts are tested against it."""
