"""What keeps a crash, a deep nesting or a control character from doing harm."""
