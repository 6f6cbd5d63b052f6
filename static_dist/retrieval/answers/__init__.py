"""From what the devices found, by searching or by scoring, to one answer a request."""
