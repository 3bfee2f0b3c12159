"""One folder for each question: its public function, its settings, its computation and its judgement."""
