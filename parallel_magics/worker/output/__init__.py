"""Captures what items print, display and plot."""
