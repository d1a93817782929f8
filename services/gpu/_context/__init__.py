"""What all users of one open device share."""
