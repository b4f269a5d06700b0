"""Charts of stored runs, the WSGI app that serves them, and the TensorBoard plugin. Nothing here imports torch.

Keep this file free of imports: TensorBoard imports it at every start, as the parent package of `tensorboard_loader`.
"""
