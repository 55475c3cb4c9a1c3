"""From a campaign's text to a plan of trials. No I/O."""
