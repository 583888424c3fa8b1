"""What keeps a crash, a deep nesting, a control character or a bad setting from doing harm."""
