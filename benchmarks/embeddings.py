"""How far quantizing moves an embedding model's vectors, against sentence-transformers in float.

python benchmarks/embeddings.py texts.txt
"""

import argparse
import warnings

import numpy as np
from sentence_transformers import SentenceTransformer

import aoquant
from aoquant.utils.texts import read_texts


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="a text or JSON Lines file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=200, help="use the first so many texts that are not blank")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "truncated to|.*: blank, and kept")

    texts = [text for text in read_texts(args.texts) if text][: args.count]
    expected = SentenceTransformer(args.model, device=args.device).encode(texts)
    print(f"{len(texts)} texts\n{'string':<12}{'MB':>6}{'mean cosine':>13}{'least':>10}{'largest difference':>20}")
    for string in ("none", "int8wo", "fp8wo", "int4wo-32", "int4wo-128"):
        model = aoquant.load(args.model, torchao_config=string, device_map=args.device)
        found = aoquant.embed(model, texts)
        cosines = (unit(found) * unit(expected)).sum(1)
        size, difference = aoquant.report(model).bytes_after / 1e6, abs(found - expected).max()
        print(f"{string:<12}{size:>6.1f}{cosines.mean():>13.5f}{cosines.min():>10.5f}{difference:>20.1e}")


if __name__ == "__main__":
    main()
