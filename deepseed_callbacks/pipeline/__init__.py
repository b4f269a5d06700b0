"""The background thread's work: merging the ranks' metrics, and making and publishing records."""
