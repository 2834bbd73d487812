"""Reading and writing through the inner saver.

store    the saver, with how it differs from others, its SQL, its locks and its way of writing
reads    the reads that runs, edits and queries share
listing  a listing for the app, without what we add to the store
"""
