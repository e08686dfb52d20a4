"""Every threshold by which `evaluate`, `fit_q` and `improve` refuse a value, withhold an interval or give a verdict.

The manual's table of thresholds is generated from this file, so each constant says in a sentence what it decides.
"""

# Intervals

TAIL = 0.025
"""Each side of an interval, and the finite-sample bound, may miss the truth with this probability."""
RESAMPLES = 1000
"""The bootstrap-t interval draws this many resamples of the episodes or groups."""
MAX_QUANTILE = 10
"""The bootstrap widens a side of an interval to at most this many standard errors."""
MIN_UNITS = 20
"""An interval needs this many episodes, or groups of equal size."""
ALARM = 3.0
"""A diagnostic that should be zero fails when it is this many standard errors away."""
FOLDS = 10
"""The log is split into this many folds, and each episode's nuisance estimates are fitted on the other folds."""
PRICE_OF_ASSUMING_LESS = 1.5
"""An estimator without the Markov assumption is primary unless its interval is more than this many times wider."""
CONTRADICTION_ROUNDING = 1e-4
"""Two results contradict each other if the gap between them exceeds this share of their size."""
RARE_REWARD_ROWS = 10
"""A reward that fewer rows hold is rounded outwards before it limits the range of possible returns."""
CLIP_CHOOSING_SHARE = 0.05
"""The finite-sample bound spends this share of the episodes on choosing where to clip the weights."""
MAX_ODDS_FACTOR = 100
"""The sensitivity analysis searches for hidden confounding up to this factor on the odds of an action."""

# Support

MAX_UNSUPPORTED = 0.02
"""A value is refused if more than this share of the policy's episodes take an action that the log does not show."""
EXCUSED_WITH_PROPENSITIES = 50
"""Actions never logged in a state are put down to chance up to this multiple of the logger's probability of them."""
EXCUSED_WITHOUT_PROPENSITIES = 3
"""Without logged propensities, that multiple is this, and the probability is Good and Turing's estimate."""
MIN_NEIGHBOURS = 100
"""Where observations do not repeat, an action counts as logged if it is among this many nearest neighbours'."""
NEIGHBOURS_PER_LABEL = 20
"""With discrete actions, at least this many neighbours are searched for each action label."""
MIN_TELLING_PROBABILITY = 0.05
"""An action that the policy takes with less than this probability may be absent among the neighbours by chance."""
SELF_SUFFICIENT_VISITS = 20
"""An observation that was logged this often is judged by its own rows, without its neighbours."""
VISITS_PER_LABEL = 5
"""With discrete actions, such an observation also needs this many visits for each action that was seen there."""
MIN_ACTION_TOLERANCE = 0.1
"""A continuous action counts as logged nearby if a neighbour's is within this share of half the logged range."""
ACTION_RANGE_SLACK = 0.2
"""A continuous action counts as never logged if it leaves the logged range by this share of half that range."""
SAME_PROBABILITY = 1e-3
"""Probability columns depend on more than the observation if they differ by more than this at one observation."""

# Logged propensities

PROPENSITY_FALSE_ALARMS = 1e-4
"""The test of logged propensities against the logged actions rejects true ones with at most this probability."""
MIN_PROPENSITY_EXCESS = 0.05
"""That test also needs some actions to occur more often than their propensities say by this share."""

# Importance weights of whole episodes

MAX_TRUNCATED = 0.01
"""Importance sampling is refused if time-outs hide more than this share of the discounted return."""
MIN_ESS_FOR_A_VALUE = 10
"""A value needs an effective sample of this many episodes, or of half the log if that is fewer."""
MIN_ESS = 100
"""An interval from episode weights needs an effective sample of this many episodes, or of half the log."""
MAX_WEIGHT_GAP_FOR_A_VALUE = 0.3
"""A value is refused if the logarithm of the mean episode weight is further than this from 0."""
MIN_TELLING_WEIGHT_GAP = 0.02
"""An interval is withheld if the mean weight differs from 1 by more than this, and by more than chance explains."""
MAX_TAIL_INDEX = 0.7
"""An interval is withheld if Hill's tail index of the episode weights is above this."""
MAX_STEP_TAIL_INDEX = 0.2
"""Where observations do not repeat, an interval is withheld if the tail index of single steps' ratios is above this."""
PRODUCT_BIAS_ALLOWANCE = 2
"""The measured bias from wrong behaviour and value models is multiplied by this, as neighbours show only part of it."""

# Markov estimators

MIN_MARGINAL_ESS = 50
"""An interval from occupancy weights needs an effective sample of this many episodes, or of half the log."""
MAX_OCCUPANCY_TAIL_INDEX = 0.5
"""Where observations do not repeat, an interval is withheld if the occupancy weights' tail index is above this."""
MAX_UNSEEN = 0.1
"""The count model is refused if more than this share of the policy's episodes reach a pair that was never counted."""
MAX_REMEMBERED_WEIGHT = 5
"""The test of the Markov assumption clips the weight of an episode's past at this."""
MIN_MARKOV_VIOLATION = 1e-4
"""That test fails only if the past predicts Bellman errors by more than this share of the returns' range."""
MAX_GAP_FROM_WDR = 0.5
"""A model's value of probability columns is refused if it lies this many of `wdr`'s interval widths outside that."""
MAX_TRUNCATED_WITH_A_CLOCK = 0.5
"""The linear model refuses a horizon past the longest episode if time-outs hide more than this share of the return."""
MAX_COUNTED_PRODUCTS = 2_000_000_000
"""The count model is refused if the horizon times the log's rows is more than this."""

# Fitted Q evaluation

MAX_NOT_NEARBY_OVERALL = 0.2
"""FQE is refused if more than this share of the policy's steps take an action not logged in similar states."""
MAX_NOT_NEARBY_AT_ONCE = 0.5
"""FQE is also refused if more than this share of the policy's episodes take such an action at one step."""
MIN_BACKUPS_PER_HORIZON = 2
"""FQE is refused if its budget allows fewer Bellman backups than this for each step of the effective horizon."""
WARM_UP_UPDATES = 100
"""The budget must also allow this many updates for the regression itself, however short the horizon."""
MAX_DRIFT = 0.05
"""FQE has not converged if its estimate moves in the last quarter by this share of its size or the returns' spread."""
MAX_WANDER = 0.04
"""FQE has not converged if its estimate ranges over more than this share of its size in the second half."""
MAX_WANDER_IN_SPREADS = 0.12
"""That range may also be this share of the returns' spread, as noisy rewards alone move the estimate."""
SATURATION_ZONE = 0.02
"""One of FQE's values is saturated if it lies within this share of the possible range from either end."""
MAX_SATURATED = 0.05
"""FQE is checked for divergence if more than this share of the policy's steps have saturated values."""
MAX_SATURATION_GAP = 0.25
"""FQE has diverged if the logged rewards fall short of those saturated values by this share of the possible range."""
MAX_SUMMED_ERROR = 0.05
"""FQE is refused if its Bellman errors along the policy's path add up to this share of its size or the spread."""

# The verdict of improve

PARTS = ("training", "training", "validation", "test", "test")
"""`improve` deals the episodes, or the groups, to its three parts in these proportions."""
MIN_UNITS_TO_SPLIT = 10
"""`improve` needs this many episodes or groups."""
POWER = 0.8
"""After an inconclusive test, `improve` names the size of log that would settle it with this probability."""
MAX_GROWTH = 1000
"""`improve` names no such size if it is more than this many times the log's."""
COST_ROUNDING = 1e-5
"""A cost may exceed its limit by this share of the logged cost, which rounding can explain."""
