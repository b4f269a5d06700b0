"""Uploads runs to experiment trackers. The code here is shared; `mlflow` and `wandb` hold what differs.

Records pass from a `RecordSource` through a `RowSampler` to a `Tracker`. A `TrackerUploader` drives that, retries after
failures and saves its progress in a `SyncState`. During training a `TrackerWorker` runs the uploader on a thread.
"""
