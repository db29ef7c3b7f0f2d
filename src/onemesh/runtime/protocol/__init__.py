"""All that controller and worker share."""
