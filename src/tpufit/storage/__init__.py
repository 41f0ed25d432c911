"""Private data in Cloud Storage buckets. gcsfs is imported only when a bucket is reached."""
