"""DeepXDE solves Burgers' equation with a physics-informed net. DDE_BACKEND picks its backend."""

import argparse

import deepxde as dde
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100, help="of 20 steps each")
args = parser.parse_args()

dde.config.set_random_seed(0)
VISCOSITY, STEPS = 0.02, 20


def residual(point, speed):
    along, with_time = (dde.grad.jacobian(speed, point, j=axis) for axis in (0, 1))
    return with_time + speed * along - VISCOSITY * dde.grad.hessian(speed, point, i=0, j=0)


class Say(dde.callbacks.Callback):
    def on_epoch_end(self):
        state = self.model.train_state
        if state.step % STEPS == 0:
            print(f"epoch {state.step // STEPS}: loss {sum(state.loss_train):.6f}")


domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 2), dde.geometry.TimeDomain(0, 1))
conditions = [
    dde.icbc.IC(domain, lambda point: np.sin(np.pi * point[:, :1]), lambda _, at_start: at_start),
    dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, at_wall: at_wall),
]
counts = {"num_domain": 5000, "num_boundary": 200, "num_initial": 200}
problem = dde.data.TimePDE(domain, residual, conditions, **counts)
model = dde.Model(problem, dde.nn.FNN([2, 64, 64, 64, 64, 1], "tanh", "Glorot normal"))

model.compile("adam", lr=1e-3, verbose=0)
callbacks = [Say(), dde.callbacks.PDEPointResampler(STEPS)]
model.train(iterations=STEPS * args.epochs, display_every=STEPS, callbacks=callbacks, verbose=0)
dde.optimizers.set_LBFGS_options(maxiter=5)
model.compile("L-BFGS", verbose=0)
model.train(verbose=0)

points = domain.random_points(500)
speeds, errors = model.predict(points), model.predict(points, operator=residual)
print(f"result: mean speed {np.abs(speeds).mean():.6f}, residual {np.abs(errors).mean():.6f}")
