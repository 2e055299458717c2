"""Snapshot stores, file readers and DataModules."""
