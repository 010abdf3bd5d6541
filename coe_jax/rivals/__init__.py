"""The methods that the papers compare with. They serve `coe evaluate`, and are not public."""
