# Everything that `import layerprobe` offers. To export a name, add one line.
from layerprobe.activations.capture import capture as capture
from layerprobe.activations.states import States as States
from layerprobe.api.comparing import compare as compare
from layerprobe.api.comparing import study as study
from layerprobe.api.inspecting import align as align
from layerprobe.api.inspecting import control_labels as control_labels
from layerprobe.api.inspecting import extract as extract
from layerprobe.api.inspecting import read as read
from layerprobe.api.inspecting import sample as sample
from layerprobe.api.probing import structure as structure
from layerprobe.api.probing import sweep as sweep
from layerprobe.api.probing import sweep_arrays as sweep_arrays
from layerprobe.api.reusing import erase as erase
from layerprobe.api.reusing import evaluate as evaluate
from layerprobe.api.reusing import steer as steer
from layerprobe.data.corpus import Corpus as Corpus
from layerprobe.data.corpus import Text as Text
from layerprobe.errors import LayerprobeError as LayerprobeError
from layerprobe.interventions.edits import Direction as Direction
from layerprobe.interventions.edits import Eraser as Eraser
from layerprobe.results.comparison import CellPlan as CellPlan
from layerprobe.results.comparison import Comparison as Comparison
from layerprobe.results.layers import LayerResult as LayerResult
from layerprobe.results.provenance import Alignment as Alignment
from layerprobe.results.record import Estimate as Estimate
from layerprobe.results.result import Result as Result
from layerprobe.run.run import Run as Run
from layerprobe.run.run import load as load
from layerprobe.site import Site as Site
from layerprobe.studies.prediction import Prediction as Prediction
from layerprobe.studies.prediction import Probe as Probe

__version__: str
