"""`gpudeck report`: what ran in a period, as one HTML page."""
