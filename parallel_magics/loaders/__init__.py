"""Watching torch and fastai loaders, and running them on workers that are not forks of the kernel."""
