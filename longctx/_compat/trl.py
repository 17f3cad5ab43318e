"""What longctx uses of TRL beyond its public interface. TRL is optional, and nothing here imports it."""

# TRL's trainers wrap a model's forward. With this keyword, the wrapper calls the decoder and scores the tokens itself.
FUSED_HEAD_KEYWORD = "fused_lm_head"
