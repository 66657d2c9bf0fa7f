"""Dask clusters and joblib."""
