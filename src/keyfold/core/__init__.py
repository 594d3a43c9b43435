"""What every operator and back end shares."""
