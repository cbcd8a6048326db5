"""In-place access to caches under torch.compile. Imported only while Dynamo traces an op."""
