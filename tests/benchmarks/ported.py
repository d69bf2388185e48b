"""A timm ViT's weights in transformers' own ViT. It computes the same function, so greedy's scores carry over."""

lazy import transformers

RENAMED = {
    "cls_token": "vit.embeddings.cls_token",
    "pos_embed": "vit.embeddings.position_embeddings",
    "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "blocks": "vit.layers",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.o_proj",
    "head": "classifier",
}


def as_transformers(model):
    block, embedding = model.blocks[0], model.patch_embed
    config = transformers.ViTConfig(
        hidden_size=model.embed_dim,
        num_hidden_layers=len(model.blocks),
        num_attention_heads=block.attn.num_heads,
        intermediate_size=block.mlp.fc1.out_features,
        layer_norm_eps=block.norm1.eps,
        image_size=embedding.img_size[0],
        patch_size=embedding.patch_size[0],
        num_labels=model.num_classes,
    )
    weights = {}
    for name, value in model.state_dict().items():
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        if "qkv" in name:
            parts = zip("qkv", value.chunk(3), strict=True)
            weights |= {name.replace("attn.qkv", f"attention.{letter}_proj"): part for letter, part in parts}
        else:
            weights[f"vit.layer{name}" if name.startswith("norm.") else name] = value
    ported = transformers.ViTForImageClassification(config).to(model.cls_token).eval()
    ported.load_state_dict(weights)
    ported.pretrained_cfg = model.pretrained_cfg
    return ported
