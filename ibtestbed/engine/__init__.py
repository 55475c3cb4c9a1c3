"""A run's life: deploy, arm, launch, fire, record."""
