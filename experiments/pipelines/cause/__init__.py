"""What in one photo caused its answer: its regions, their occlusion, and their look-alikes."""
