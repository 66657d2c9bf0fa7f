"""Chromium, against a real JupyterLab."""
