"""Chain-of-Explanation: from a survey of channels to an atlas and to explanations."""
