"""What the families are made of, and the spellings that most of them share."""
