"""What items print, display and draw."""
