"""What comes from users and goes back to them: argument checks, numbers as text, and files."""
