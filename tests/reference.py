"""Slow, plain twins of the fast paths, written straight from the papers. They share no code with subreg_lib."""

import math
import statistics

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def black(model):
    cfg = model.pretrained_cfg
    return (-torch.tensor(cfg["mean"], dtype=torch.float64) / torch.tensor(cfg["std"], dtype=torch.float64))[
        :, None, None
    ]


def psi(model, image, regions, subsets, target, weights=(1, 1, 1)):
    """Eqs. 1-4 for a list of subsets, as one batch of kept and one of removed views: score, kept p, removed p."""
    masks = torch.stack([torch.isin(regions, regions.new_tensor(subset)) for subset in subsets])[:, None]
    fill = black(model).to(image)
    kept = model(torch.where(masks, image, fill))
    removed = model(torch.where(masks, fill, image))
    consistency = kept.softmax(1)[:, target]
    confidence = 1 - kept.shape[1] / (kept.exp() + 1).sum(1)
    left = removed.softmax(1)[:, target]
    return weights[0] * consistency + weights[1] * confidence + weights[2] * (1 - left), consistency, left


@torch.no_grad()
def search(model, image, regions, target, weights=(1, 1, 1), stop_at=None):
    """Greedy: the order, and the kept and removed probability after each pick."""
    order, kept, removed = [], [], []
    remaining = regions.unique().tolist()
    while remaining and not (stop_at is not None and kept and kept[-1] >= stop_at):
        score, consistency, left = psi(model, image, regions, [[*order, r] for r in remaining], target, weights)
        best = int(score.argmax())
        order.append(remaining.pop(best))
        kept.append(float(consistency[best]))
        removed.append(float(left[best]))
    return order, kept, removed


def ranking_terms(
    model, image, regions, label, weights=(1, 1, 1), margin=0.05, threshold=0.7, min_confidence=0.8, max_area=0.5
):
    """Algorithm 1 for one sample. Yields Eq. 7 a greedy step at a time, so that a caller can free each graph."""
    with torch.no_grad():
        probability, predicted = model(image[None])[0].softmax(0).max(0)
    order, kept, _ = search(model, image, regions, int(predicted), weights, threshold)
    area = torch.isin(regions, regions.new_tensor(order)).double().mean()
    if predicted != label or probability <= min_confidence or area >= max_area or kept[-1] < threshold:
        return
    image, regions = image.flip(-1), regions.flip(-1)
    everything = regions.unique().tolist()
    n, k = len(everything), len(order)
    for i, pick in enumerate(order):
        rivals = [r for r in everything if r not in order[: i + 1]]
        score, consistency, _ = psi(model, image, regions, [[*order[:i], r] for r in [pick, *rivals]], label, weights)
        term = (score[1:] - score[0] + margin).relu().sum() / ((2 * n - k - 1) * k / 2)  # Eq. 5
        yield term + (threshold - consistency[0] + margin).relu() if i == k - 1 else term  # Eq. 6


def ranking_loss(model, images, regions, labels, **settings):
    samples = zip(images, regions, labels.tolist(), strict=True)
    return sum(term for sample in samples for term in ranking_terms(model, *sample, **settings)) / len(images)


def training_cam(model, images, targets=None, pooled=False):
    """A plain double backward: the stock forward pass, with unfused attention throughout. Maps and logits."""
    seen = []
    with model.blocks[-1].norm1.register_forward_hook(lambda m, x, y: seen.append(y)), sdpa_kernel(SDPBackend.MATH):
        logits = model(images)
    targets = logits.argmax(1) if targets is None else targets
    (gradient,) = torch.autograd.grad(logits[range(len(images)), targets].sum(), seen[0], create_graph=True)
    a, g = seen[0][:, model.num_prefix_tokens :], gradient[:, model.num_prefix_tokens :]
    cam = (a * (g.mean(1, keepdim=True) if pooled else g)).sum(2).relu()
    return cam.unflatten(1, (images.shape[2] // model.patch_embed.patch_size[0], -1)), logits


def gc_loss(model, images, labels, composite, quadrants, pooled=False):
    """GC for given composites, on a model built with dynamic_img_size. The penalty and the logits."""
    single, logits = training_cam(model, images, labels, pooled)
    whole, _ = training_cam(model, composite, labels, pooled)
    h, w = single.shape[1:]
    total = 0
    for small, large, quadrant in zip(single, whole, quadrants, strict=True):
        row, column = divmod(int(quadrant), 2)
        placed = F.pad(small, (column * w, (1 - column) * w, row * h, (1 - row) * h))
        difference = (large / large.sum().clamp(min=1e-8) - placed / placed.sum().clamp(min=1e-8)).abs()
        total = total + difference.mean() * difference.numel() / 196
    return total / len(images), logits


def cgc_loss(model, images, transform, temperature=0.5, pooled=False):
    """CGC for a given transform of images and maps. The penalty and both views' logits."""
    maps, logits = training_cam(model, images, None, pooled)
    q, crop_logits = training_cam(model, transform(images), logits.argmax(1), pooled)
    q, k = ([m.flatten() / m.norm().clamp(min=1e-8) for m in x] for x in (q, transform(maps[:, None])))
    total = 0
    for i in range(len(q)):
        similarities = torch.stack([q[i] @ k[i], *(q[i] @ q[j] for j in range(len(q)) if j != i)]) / temperature
        total = total - similarities.log_softmax(0)[0]
    return total / len(q), logits, crop_logits


def _attention(block, x):
    attn = block.attn
    q, k, v = attn.qkv(block.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
    q, k = attn.q_norm(q), attn.k_norm(k)
    return (q @ k.mT * attn.scale).softmax(-1), q, k, v


@torch.no_grad()
def rollout(model, images, fuse=torch.mean, discard=0.0):
    x = model.norm_pre(model._pos_embed(model.patch_embed(images)))
    identity = joint = torch.eye(x.shape[1], device=x.device)
    for block in model.blocks:
        attention = fuse(_attention(block, x)[0], 1)
        for matrix in attention:
            matrix.view(-1)[matrix.flatten().argsort()[: int(discard * matrix.numel())]] = 0
        mixed = (attention + identity) / 2
        joint, x = mixed / mixed.sum(-1, keepdim=True) @ joint, block(x)
    return joint[:, 0, model.num_prefix_tokens :]


def grad_eclip(model, image, target):
    x = model.blocks[:-1](model.norm_pre(model._pos_embed(model.patch_embed(image[None]))))
    block, prefix = model.blocks[-1], model.num_prefix_tokens
    attention, q, k, v = _attention(block, x)
    output, q, k, v = (heads.transpose(1, 2).flatten(2) for heads in (attention @ v, q, k, v))
    x = x + block.ls1(block.attn.proj(output))
    logits = model.forward_head(model.norm(x + block.ls2(block.mlp(block.norm2(x)))))
    w = torch.autograd.grad(logits[0, target], output)[0][0, 0]
    s = F.cosine_similarity(q[0, :1], k[0, prefix:])
    return ((s - s.min()) / (s.max() - s.min()) * (v[0, prefix:] @ w)).relu().detach()


def drafted_gain(model, view, candidate, tokens, score, first_block):
    """One candidate's estimate, from attention recomputed in full with the keys and values of `tokens` swapped."""
    x, new = (model.norm_pre(model._pos_embed(model.patch_embed(image[None]))) for image in (view, candidate))
    x, new = x.detach().requires_grad_(), new.detach()
    touched = torch.isin(torch.arange(x.shape[1]), tokens)[:, None]

    def rest(block, x, output):
        x = x + block.ls1(block.attn.proj(output.transpose(1, 2).flatten(2)))
        return x + block.ls2(block.mlp(block.norm2(x)))

    outputs, changes = [], []
    for block in model.blocks:
        attention, q, k, v = _attention(block, x)
        _, new_q, new_k, new_v = _attention(block, new)
        q, k, swapped = (torch.where(touched, a, b) for a, b in ((new_q, q), (new_k, k), (new_v, v)))
        output, other = attention @ v, (q @ k.mT * block.attn.scale).softmax(-1) @ swapped
        outputs.append(output)
        changes.append((other - output) * ~touched)
        x, new = rest(block, x, output), rest(block, new, other)
    outputs, changes = [*outputs[first_block:], x], [*changes[first_block:], (new - x) * touched]
    gradients = torch.autograd.grad(score(model.forward_head(model.norm(x))).sum(), outputs)
    return sum(float((gradient * change.detach()).sum()) for gradient, change in zip(gradients, changes, strict=True))


@torch.no_grad()
def attnlrp(model, image, target, gamma):
    """Each patch's relevance, passed down layer by layer with the paper's rules, for one image."""

    def linear(layer, x, gamma=0.0):
        terms = torch.cat([x[:, None] * layer.weight, layer.bias.expand(len(x), -1)[..., None]], 2)  # token, out, in
        z = terms.sum(2)
        terms = terms + gamma * terms * (terms * z[..., None] > 0)
        return z, lambda r: (terms * (r / terms.sum(2))[..., None]).sum(1)[:, :-1]

    def norm(layer, x):
        width = x.shape[1]
        matrix = (torch.eye(width) - 1 / width).to(x) * layer.weight[:, None]
        terms = x[:, None] * matrix / (x.var(1, correction=0) + layer.eps).sqrt()[:, None, None]
        return layer(x), lambda r: (terms * (r / layer(x))[..., None]).sum(1)

    def block_rules(block, x):
        normed, through_norm1 = norm(block.norm1, x)
        qkv, through_qkv = linear(block.attn.qkv, normed)
        q, k, v = qkv.unflatten(1, (3, block.attn.num_heads, -1)).permute(1, 2, 0, 3)
        scores = q @ k.mT * block.attn.scale
        weights = scores.softmax(-1)
        mixed = weights @ v
        attended, through_proj = linear(block.attn.proj, mixed.transpose(0, 1).flatten(1))
        middle = x + attended
        normed, through_norm2 = norm(block.norm2, middle)
        hidden, through_fc1 = linear(block.mlp.fc1, normed, gamma)
        fed, through_fc2 = linear(block.mlp.fc2, block.mlp.act(hidden), gamma)

        def back(r):
            r = r / (middle + fed)
            r = (middle * r + through_norm2(through_fc1(through_fc2(fed * r)))) / middle
            share = through_proj(attended * r).unflatten(1, (len(q), -1)).transpose(0, 1) / (2 * mixed)
            of_weights, of_v = weights * (share @ v.mT), v * (weights.mT @ share)
            of_scores = scores * (of_weights - weights * of_weights.sum(-1, keepdim=True))
            share = of_scores / (2 * scores) * block.attn.scale
            of_qkv = torch.stack([q * (share @ k), k * (share.mT @ q), of_v]).permute(2, 0, 1, 3).flatten(1)
            return x * r + through_norm1(through_qkv(of_qkv))

        return middle + fed, back

    patches = model.patch_embed(image[None])
    x = first = model._pos_embed(patches)[0]
    rules = []
    for block in model.blocks:
        x, back = block_rules(block, x)
        rules.append(back)
    normed, through_norm = norm(model.norm, x)
    relevance = through_norm(F.pad(normed[:1] * model.head.weight[target], (0, 0, 0, len(x) - 1)))
    for back in reversed(rules):
        relevance = back(relevance)
    return (relevance[1:] * patches[0] / first[1:]).sum(1)


def stale_search(model, image, regions, target, gradients, attention=False):
    """The drafted search of any model, for a 7 x 7 grid, as docs/methods.md describes it. Returns the order."""
    fill = black(model).to(image)

    def run(subset, side):
        """The probability and the score of one view: side 0 shows the subset, and side 1 hides it."""
        with torch.no_grad():
            score, *both = psi(model, image, regions, [subset], target, (1 - side, 1 - side, side))
        p = float(both[side])
        return p, float(score) + (0.1 * math.log(1 - p) if side else 0.15 * math.log(p))

    def odds(p):
        return math.log(p + 1e-30) - math.log(1 - p + 1e-7)

    def standardised(values):
        mean, deviation = (f(list(values.values()) or [0]) for f in (statistics.mean, statistics.pstdev))
        return {r: (value - mean) / (deviation or 1) for r, value in values.items()}

    def beside(r, picks):
        return any(abs(r // 7 - pick // 7) + abs(r % 7 - pick % 7) == 1 for pick in picks)

    order, gain, last_run = [], [{}, {}], [{}, {}]
    while left := [r for r in range(49) if r not in order]:
        now = [run(order, side)[0] for side in (0, 1)]
        rising, lingering = now[0] < 0.5 or now[0] - run(order[:-3], 0)[0] > 0.02, now[1] > 0.1
        lead = int(lingering and not rising)
        first, second = ((12, 8) if rising else (10, 3)) if lingering else (12 if rising else 3, 1)
        if attention:
            first, second = ((22, 12) if rising else (10, 10)) if lingering else (22 if rising else 7, 1)
        slope = {}
        if gradients and (rising or lingering):
            strength = torch.tensor([1.0 - lead if r in order else 0.6 for r in range(49)], dtype=image.dtype)
            p = model((fill + strength.requires_grad_()[regions] * (image - fill))[None]).softmax(1)[0, target]
            found = torch.autograd.grad(p.logit(), strength)[0]
            slope = standardised({r: float(found[r]) for r in left})
        stale = standardised({r: gain[lead][r] for r in left if r in gain[lead]})
        rank = {
            r: stale.get(r, 0) + 0.7 * slope.get(r, 0) + 0.05 * (len(order) - last_run[lead].get(r, 0)) for r in left
        }
        rank = {r: rank[r] + 2 * beside(r, order) + beside(r, order[-1:]) for r in left}

        scores = dict.fromkeys(sorted(left, key=rank.get, reverse=True)[: first if order else 49], 0)
        for side, survivors in ((lead, second), (1 - lead, 1)):
            for r in scores:
                p, score = run([*order, r], side)
                scores[r] += score
                gain[side][r], last_run[side][r] = (odds(p) - odds(now[side])) * (1 - 2 * side), len(order) + 1
            scores = {r: scores[r] for r in sorted(scores, key=scores.get, reverse=True)[:survivors]}
        order += scores
    return order
