"""Running the chain of engines: the schedule, random draws, the denoiser, views and Ray."""
