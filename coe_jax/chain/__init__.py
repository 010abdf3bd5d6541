"""Chain-of-Explanation: ranking channels, their polysemanticity, and circuits."""
