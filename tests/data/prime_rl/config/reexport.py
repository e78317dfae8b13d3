from prime_rl_configs.trainer import *
from prime_rl_configs.trainer import CustomLossConfig, DefaultLossConfig
