"""`NeuralRecommender` and its model."""
