"""Pretrained models and adapters, on the Hub, on Kaggle and in folders."""
