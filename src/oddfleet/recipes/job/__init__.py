"""The job behind `oddfleet train`: from settings to a run folder with checkpoints and exported weights."""
