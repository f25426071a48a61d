"""Small scripts that `doctor --deep` launches as it would a user's."""
