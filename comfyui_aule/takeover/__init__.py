"""How a model's attention calls reach Aule."""
