"""Episodes that a program of the user's leads, by calling the policy as a chat endpoint."""
