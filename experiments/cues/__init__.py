"""What a photo can be given or robbed of, one kind a file, and the trial that tests any of them."""
