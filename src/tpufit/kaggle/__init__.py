"""Folders for Kaggle's own client to upload. Nothing here talks to Kaggle."""
